"""Certificates from a private authority."""

from support.programs import run

_NEW = ("openssl", "req", "-x509", "-nodes", "-days", "7", "-newkey")
_EC, RSA = ("ec", "-pkeyopt", "ec_paramgen_curve:P-256"), ("rsa:2048",)


def authority(folder):
    files = ("-keyout", folder / "ca.key", "-out", folder / "ca.crt")
    run(*_NEW, *_EC, *files, "-subj", "/CN=test-ca", "-addext", "keyUsage=critical,keyCertSign,digitalSignature")


def certificate(folder, name, subject, addresses, key=_EC):
    files = ("-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt")
    signer = ("-CA", folder / "ca.crt", "-CAkey", folder / "ca.key")
    extensions = ("-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={','.join(addresses)}")
    run(*_NEW, *key, *files, *signer, *extensions, "-subj", subject)
