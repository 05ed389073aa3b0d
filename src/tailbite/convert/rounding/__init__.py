"""From weights and their Hessians to trellis codes."""
