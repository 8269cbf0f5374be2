"""The LMDB databases of Caffe and Caffe2."""
