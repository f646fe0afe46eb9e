# A replica on each GPU of this host; without a GPU, on two logical CPU devices.
name: mirrored
