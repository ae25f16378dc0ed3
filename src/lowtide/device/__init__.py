"""Where bytes really live: the arena behind PyTorch's allocator, and the store that spills go to."""
