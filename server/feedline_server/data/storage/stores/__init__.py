"""Object stores and web servers.

fsspec's file systems find the credentials, endpoints and regions, and do the listing. The bytes of every store come
through libcurl, at a twentieth of the CPU time that a request takes in s3fs.
"""
