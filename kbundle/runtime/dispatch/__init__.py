"""Chooses a request's candidate and geometry. It is pure: nothing here touches a device."""
