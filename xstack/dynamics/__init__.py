"""Where bodies of the Solar System, and those who observe them, are."""
