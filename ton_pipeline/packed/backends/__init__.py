"""What the fast path does differently on each kind of device."""
