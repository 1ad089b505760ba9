# Which of 200 users sent their 40-symbol pilot, seen on 8 antennas.
name: activity
m: 40
"n": 200
complex: true
snapshots: 8
snr_db: 10
metrics: [nmse_db, miss]
