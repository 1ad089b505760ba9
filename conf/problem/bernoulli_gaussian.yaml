# The SBL paper's problem: 150x250, a tenth of the entries non-zero, 20 dB. These are the defaults of every problem.
name: bernoulli_gaussian
