"""Edit Flows and mask diffusion, writing whole texts that a program can check."""
