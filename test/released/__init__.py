"""What released code gave and saved, which every later version must still give and load."""
