"""The live recovery rules on a virtual clock."""
