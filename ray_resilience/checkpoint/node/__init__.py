"""What happens on one node: its folders, and the transfers to and from them."""
