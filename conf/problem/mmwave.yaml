# A 16x64 multipath channel from 256 random pilots, sparse in the twice oversampled 2-D DFT.
name: mmwave
m: 256
shape: [16, 64]
complex: true
matrix: qpsk
signal: multipath
dictionary: dft
oversampling: 2
activity: 0.01
