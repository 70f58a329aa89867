"""From a request to a choice of candidate and its geometry. Pure: nothing here has a device."""
