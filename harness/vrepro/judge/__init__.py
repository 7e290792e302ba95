"""Evidence and expectations become a verdict. Pure."""
