"""What `warpsmith bench` runs: Warpsmith, its peers and the hardware's limit, side by side."""
