"""What fills the screen between the header and the footer. A page keeps its state and draws it as lines."""
