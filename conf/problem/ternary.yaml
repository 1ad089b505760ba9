# The VAMPire paper's problem: exactly five entries of +-1, and columns whose amplitudes span 14 dB.
name: ternary
m: 50
"n": 100
signal: ternary
activity: 0.05
exact_count: true
power_profile: 0.2
snr_db: null
noise_var: 0.0199526231  # 17 dB below 1
metrics: [ser, nmse_db]
