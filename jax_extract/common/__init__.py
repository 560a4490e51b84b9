"""What every other package needs: statuses, limits and argument checks."""
