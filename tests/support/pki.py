"""Certificates from a private authority."""

from support.programs import run

_NEW_KEY = ("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "7")


def authority(folder):
    files = ("-keyout", folder / "ca.key", "-out", folder / "ca.crt")
    run(*_NEW_KEY, *files, "-subj", "/CN=test-ca", "-addext", "keyUsage=critical,keyCertSign,digitalSignature")


def certificate(folder, name, subject, addresses):
    files = ("-keyout", folder / f"{name}.key", "-out", folder / f"{name}.crt")
    signer = ("-CA", folder / "ca.crt", "-CAkey", folder / "ca.key")
    extensions = ("-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={','.join(addresses)}")
    run(*_NEW_KEY, *files, *signer, *extensions, "-subj", subject)
