"""The solvers: functions from frozen data to frozen data. Nothing here imports torch."""
