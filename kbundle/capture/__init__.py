"""Other people's programs. All that touches a private name of Triton or torch in them is here."""
