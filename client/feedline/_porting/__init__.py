"""What only programs that were written for DALI need: its operator classes, module paths and scheduled run."""
