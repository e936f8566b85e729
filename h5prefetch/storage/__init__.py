"""Where bytes come from. Nothing above this knows a descriptor or an inode."""
