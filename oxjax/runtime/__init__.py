"""The machine: its devices, the processes of a run, and autotuning."""
