"""What moves an output besides the inputs. Each file holds one part: its equation, its moves and its sentence."""
