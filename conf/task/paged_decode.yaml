name: paged_decode
