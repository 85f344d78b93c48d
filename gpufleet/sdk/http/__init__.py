"""What the providers of rented machines share. Discovery imports `credentials`, so this imports nothing."""
