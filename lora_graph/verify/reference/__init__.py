"""The user's model in eager torch, which a bundle is held to."""
