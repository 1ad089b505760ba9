# Three sources on a one-degree grid, seen by 20 antennas in 10 snapshots.
name: doa
m: 20
"n": 180
complex: true
matrix: steering
signal: sources
activity: 0.0167
snapshots: 10
snr_db: 10
metrics: [nmse_db, exact_support]
