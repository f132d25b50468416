"""The settings files of accelerate and of transformers' Trainer, read and written without either library."""
