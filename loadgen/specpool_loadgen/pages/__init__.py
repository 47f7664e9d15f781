"""Reports as single HTML files. They are built as element trees, so text cannot become markup, and have no script."""
