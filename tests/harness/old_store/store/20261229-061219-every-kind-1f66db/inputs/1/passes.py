print("passed")
