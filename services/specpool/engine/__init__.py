"""Forward passes over paged KV, and sampling."""
