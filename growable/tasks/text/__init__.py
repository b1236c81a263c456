"""The character-level text task: corpus loading, the validation split, generation, search and scoring."""
