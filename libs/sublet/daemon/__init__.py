"""What every service's process needs: start-up and HTTP."""
