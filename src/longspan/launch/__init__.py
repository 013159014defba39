"""Process supervision: how a job's ranks start, notice a failure, and end together.

`start.py` runs a job in this process or starts ranks for it. `machines.py` reads the job's size from environment
variables, and `world.py` joins a rank to the others. `launcher.py` starts and supervises one machine's ranks, after
`rendezvous.py` has found the other machines. In each rank, `watchdog.py` detects stalls by reading `heartbeat.py`.
Ranks and launchers tell each other of a failure through `status_store.py`.
"""
