"""Process supervision: how a job's ranks start, notice a failure, and end together.

Read `start.py` (run here, or start ranks), `machines.py` (what the environment says) and `world.py` (a rank joins).
`launcher.py` starts and supervises one machine's ranks, after `rendezvous.py` has found the other machines. In each
rank `watchdog.py` reads `heartbeat.py`, and news of a failure travels through `status_store.py`.
"""
