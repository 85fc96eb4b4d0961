# shellcheck shell=bash
# Makes the locked programs trust what the host trusts.
for bundle in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/cert.pem; do
  if [ -z "${SSL_CERT_FILE:-}" ] && [ -f "$bundle" ]; then export SSL_CERT_FILE=$bundle; fi
done
unset bundle
# pip and micromamba would trust their own bundles, which lack a company's authority.
if [ -n "${SSL_CERT_FILE:-}" ]; then
  export REQUESTS_CA_BUNDLE=${REQUESTS_CA_BUNDLE:-$SSL_CERT_FILE}
  export MAMBA_SSL_VERIFY=${MAMBA_SSL_VERIFY:-$SSL_CERT_FILE}
fi
