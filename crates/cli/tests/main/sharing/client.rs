//! The client library, constructed from an address, a pin and a token.

use kuntur_client::{Client, ClientError, PoolDir};
use kuntur_protocol::api::{JobsQuery, TokensQuery};
use kuntur_protocol::{ApiError, CertificatePin, DaemonAddress};

use super::fixture::SharedPoolFixture;

#[tokio::test]
#[ignore = "needs root"]
async fn a_client_without_a_pool_directory_reaches_both_daemons_and_returns_typed_errors() {
    let pool = SharedPoolFixture::new();
    let _manager = pool.start_manager();
    pool.wait_until("kuntur status -schedd -af Name | wc -l", "1\n");
    pool.run_ok("kuntur invite user remote | KUNTUR_DIR=remote kuntur join");
    let token = pool.run_ok("KUNTUR_DIR=remote kuntur pass");
    let membership = PoolDir::new(pool.path("remote")).unwrap().load_membership().unwrap();
    let negotiator = membership.get_manager_addresses(token.trim()).remove(0);

    let client = Client::from_address(negotiator.clone());
    assert_eq!(client.get_user_name(), "remote");
    let schedds = client.connect_all_schedds().await.unwrap();
    assert_eq!(schedds.len(), 1);
    for schedd in [&client, &schedds[0].1] {
        assert_eq!(schedd.collect_ads(&JobsQuery::default()).await.unwrap(), []);
    }
    let error = client.collect_ads(&TokensQuery).await.unwrap_err();
    assert!(matches!(error, ClientError::Api(ApiError::Forbidden(_))), "{error}");

    let pin = Some(CertificatePin::from_certificate(b"another certificate"));
    let error = Client::from_address(DaemonAddress { pin, ..negotiator }).collect_ads(&TokensQuery).await.unwrap_err();
    assert!(matches!(error, ClientError::Unreachable { was_sent: false, .. }), "{error}");
    assert!(error.to_string().contains("does not match the pin"), "{error}");
}
