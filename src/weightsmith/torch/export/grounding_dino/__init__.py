"""GroundingDINO: its six-input interface, its deformable attention, and its authors' checkpoints."""
