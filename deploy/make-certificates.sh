#!/usr/bin/env bash
# Make FOLDER/{scheduler,worker,client}/{ca,cert,key}.pem, signed by a new CA.
# Dask runs code for any holder of a certificate from its CA. So this one signs nothing else, and its key is not kept.
set -euo pipefail
folder=${1:?Usage: make-certificates.sh NEW_FOLDER [DAYS]}
days=${2:-365}

umask 077
mkdir "$folder"
cd "$folder"
trap 'rm -f ca-key.pem ca.pem' EXIT

issue() {
    openssl req -config /dev/null -x509 -days "$days" -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
        -addext subjectKeyIdentifier=hash "$@"
}

issue -subj "/CN=bigface CA" -keyout ca-key.pem -out ca.pem \
    -addext basicConstraints=critical,CA:TRUE,pathlen:0 -addext keyUsage=critical,keyCertSign

for role in scheduler worker client; do
    mkdir "$role"
    cp ca.pem "$role"
    # Dask's processes both call and answer, and do not check host names.
    issue -subj "/CN=bigface $role" -keyout "$role/key.pem" -out "$role/cert.pem" -CA ca.pem -CAkey ca-key.pem \
        -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
        -addext authorityKeyIdentifier=keyid
done
