"""What a bundle does besides continuing a prompt: embed, rank, classify and transcribe."""
