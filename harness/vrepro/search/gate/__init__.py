"""`vrepro gate`: chooses the set-ups that run the lines of a diff, and compares them with its base."""
