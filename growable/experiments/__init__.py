"""Operations on runs and their snapshots, shared by the commands and the public Python API."""
