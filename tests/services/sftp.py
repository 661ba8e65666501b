"""An SFTP server on the loopback interface, serving this machine's files as the current user.

SFTP_USERNAME=... SFTP_PASSWORD=... python -m tests.services.sftp PORT
"""

import asyncio
import os
import socket
import sys

import asyncssh


class Login(asyncssh.SSHServer):
    def connection_made(self, conn):
        conn.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == (os.environ["SFTP_USERNAME"], os.environ["SFTP_PASSWORD"])


async def serve(port):
    server = await asyncssh.listen(
        "127.0.0.1",
        port,
        server_factory=Login,
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        sftp_factory=True,
        gss_host=None,
    )
    await server.wait_closed()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
