"""Code that another compiler has made: PTX, cubins and fatbins."""
