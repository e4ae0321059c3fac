"""Where the calls of the ranks first differ, in what way, and which condition led there."""
