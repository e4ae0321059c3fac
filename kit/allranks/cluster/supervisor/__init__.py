"""Watch a running cell, stop it at a finding, and keep the ranks usable afterwards."""
