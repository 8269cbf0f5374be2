"""Object stores and web servers.

The clouds' libraries find the credentials, endpoints and regions. Requests go through libcurl, at a twentieth of the
CPU time that one takes in s3fs, and so all share one pace and one proxy.
"""
