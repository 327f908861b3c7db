"""What runs compiled code: targets, the disk cache, the loader, the thread pool and the native entry point."""
