"""Dialogs: they ask and show, and leave every action to the fleet."""
