"""The codecs that turn levels into bytes. `registry` lists them."""
