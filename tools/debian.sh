# Sourced by the scripts that run Python for another processor.

# unpack_debian_packages FOLDER ARCHITECTURE RELEASE PACKAGE...
# With their dependencies, from this system's Debian mirror. Its own package state is left alone.
unpack_debian_packages() {
    local root=$1 architecture=$2 release=$3 && shift 3
    local state=$root/apt mirror
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main" \
        >"$state/sources.list"
    local apt=(apt-get -qq -o "APT::Architecture=$architecture" -o "APT::Architectures::=$architecture"
        -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
        -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
        -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends -y "$@"
    for package in "$state"/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
}
